"""The report as one HTML page. Its script and styles are the files in `assets`."""
