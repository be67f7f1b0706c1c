"""The release. Modules read it here, since importing the root would make them depend on all that it offers."""

__version__ = "0.3.0"
