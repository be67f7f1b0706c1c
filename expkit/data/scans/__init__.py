"""Medical scans: finding cases, describing them, and bringing them to one grid."""
