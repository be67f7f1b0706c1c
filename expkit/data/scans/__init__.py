"""Medical scans in NIfTI files: finding cases, describing them, and bringing them to one grid."""
