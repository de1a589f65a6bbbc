"""The names of what a run writes: readers, writers and the search for slides all go by them."""

# In the output folder
SLIDES_CSV = "slides.csv"
PATIENTS_CSV = "patients.csv"
REGIONS_CSV = "regions.csv"
INDEX_PAGE = "index.html"
QUPATH_SCRIPT = "import-into-qupath.groovy"
CHANGED = "changed"
"""Holds the files that people have edited and a run would have replaced. A slide's folder has one too."""
RUN_FILES = (SLIDES_CSV, PATIENTS_CSV, REGIONS_CSV, INDEX_PAGE, QUPATH_SCRIPT)
RESULTS_MARK = ".wsi-engine"
"""A folder of locks and unfinished work, which also marks the output folder as one."""

# In a slide's folder
OWNER_FILE = ".wsi-engine-slide"
"""Marks a folder of results, and names the slide that they belong to."""
CHECKSUMS = ".wsi-engine-checksums"
PREVIOUS = "previous"
SUMMARY_FILE = "summary.json"
REPORT_PAGE = "report.html"
OVERLAY = "overlay.jpg"
THUMBNAIL = "thumbnail.jpg"
HEATMAP = "heatmap.ome.zarr"
TILES_CSV = "tiles.csv"
TILES_GEOJSON = "tiles.geojson"
REGIONS_GEOJSON = "regions.geojson"
QUALITY_GEOJSON = "quality.geojson"
FEATURES = "features.h5"
STORE_NAME = "tiles.ome.zarr"
PREDICTIONS = "predictions.zarr"
SURVEY = "survey.npz"
"""A tile store has one too."""

# In a tile store
STORE_MANIFEST = "manifest.json"
STORE_CHECKSUMS = "checksums.npy"
