"""`wsi-engine view`: an output folder's pages, with the slides at full detail, and decisions."""
