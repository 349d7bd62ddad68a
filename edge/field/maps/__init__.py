"""From field logs to a report, GIS files and a prescription."""
