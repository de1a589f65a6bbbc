/*
 * Imports wsi-engine's results into QuPath 0.6 or later or, as export-from-qupath.groovy, saves your own annotations
 * beside them for `wsi-engine adapt`. For research only. Not a diagnosis.
 *
 * Open this file in QuPath from the folder of results where it lies, then choose Run > Run for the open image, or
 * Run > Run for project. Each wsi-engine run writes it anew: to change it, save it here under another name.
 * On the command line, --args FOLDER names another folder of results.
 */

import qupath.lib.io.GsonTools
import qupath.lib.io.PathIO
import qupath.lib.scripting.QP
import qupath.lib.scripting.ScriptAttributes

// With false, only regions are imported, which is much quicker.
boolean withTiles = true
// This is all that the two scripts differ in.
boolean exporting = false

def imageData = QP.getCurrentImageData()
if (imageData == null) {
    println 'wsi-engine: open an image first, or choose Run > Run for project.'
    return
}
def server = imageData.getServer()
def uri = server.getURIs().find { it.getScheme() == 'file' }
if (uri == null) {
    println 'wsi-engine: nothing done: the image is not a file on this computer.'
    return
}
File image = java.nio.file.Paths.get(uri).toFile()
def say = { message -> println "wsi-engine: ${image.name}: ${message}" }

def matches = findResults(resultsFolder(), image)
// QuPath shows each scene of a file as an image of its own, and only its size tells which.
if (matches.size() > 1) {
    def sized = matches.findAll {
        def box = it.summary.geometry?.bounds_px
        it.summary.scene != null && box != null && box[2] - box[0] == server.getWidth() && box[3] - box[1] == server.getHeight()
    }
    matches = sized ?: matches
}
if (matches.size() != 1) {
    say(matches ? "nothing done: several results fit it (${matches*.folder*.name.join(', ')})." : 'has no result here.')
    return
}
File folder = matches[0].folder
Map summary = matches[0].summary
if (summary.geometry == null) {
    say "nothing done: ${summary.status}. ${summary.error}"
    return
}
if (!summary.files.containsKey('tiles.geojson')) {
    say 'nothing done: this model gives features, which have no heatmap.'
    return
}
def bounds = summary.geometry.bounds_px*.intValue()
def analysedSize = [bounds[2] - bounds[0], bounds[3] - bounds[1]]
def size = [server.getWidth(), server.getHeight()]
if (size != analysedSize) {
    say "nothing done: it is ${size.join(' x ')} px here, but ${analysedSize.join(' x ')} px were analysed. " +
        'Open the main image of the same file with OpenSlide, without rotation or --no-crop.'
    return
}

def hierarchy = imageData.getHierarchy()
def earlier = hierarchy.getAllObjects(false).findAll {
    it.isLocked() && it.getMetadata().get('wsi-engine') == fingerprint(it)
}
if (exporting) {
    def own = hierarchy.getAllObjects(false).findAll { it.isAnnotation() && it.getPathClass() != null && it.getROI().isArea() } - earlier
    File target = new File(folder, 'from-qupath.geojson')
    // The same image in another project has no annotations, and must not wipe out these.
    if (own)
        PathIO.exportObjectsAsGeoJSON(target, own, PathIO.GeoJsonExportOptions.FEATURE_COLLECTION)
    say(own ? "exported ${own.size()} annotations to ${folder.name}." : 'nothing exported: none of your annotations has a class.' +
        (target.exists() ? " An earlier export stays until you delete ${target}." : ''))
    return
}

// Everything is read before anything is removed, so that a damaged file changes nothing.
def objects = summary.files.containsKey('regions.geojson') ? PathIO.readObjects(new File(folder, 'regions.geojson')) : []
if (summary.files.containsKey('quality.geojson'))
    objects = objects + PathIO.readObjects(new File(folder, 'quality.geojson'))
int regions = objects.size()
if (withTiles)
    objects = objects + PathIO.readObjects(new File(folder, 'tiles.geojson'))
objects.each {
    it.setLocked(true)
    it.getMetadata().put('wsi-engine', fingerprint(it))
}
hierarchy.removeObjects(earlier, true)
hierarchy.addObjects(objects)

String unlabelled = (summary.status == 'ok' ? 'values only' : summary.status) + ', no label'
String result = "${summary.label ?: unlabelled} (${summary.scope})" + (summary.needs_review ? ', needs review' : '')
def entry = QP.getProjectEntry()
if (entry != null) {
    entry.getMetadata().put('wsi-engine', result)
    QP.getProject().syncChanges()
}
say "${result}. Imported ${regions} regions and ${objects.size() - regions} tiles from ${folder.name}."

/** An imported object that someone has since renamed, reclassified or redrawn is theirs, and is never replaced. */
String fingerprint(object) {
    def roi = object.getROI()
    return Integer.toHexString([object.getName(), object.getPathClass(), roi.getArea(), roi.getBoundsX(),
                                roi.getBoundsY()].toString().hashCode())
}

File resultsFolder() {
    def given = lookUp(ScriptAttributes.ARGS)
    def script = lookUp(ScriptAttributes.FILE_PATH)
    File folder = given ? new File(given[0]) : script ? new File(script).getAbsoluteFile().getParentFile() : null
    if (folder == null || !new File(folder, 'slides.csv').isFile())
        throw new IllegalArgumentException('wsi-engine: open this script from the folder of results, beside slides.csv.')
    return folder
}

def lookUp(String name) {
    try {
        return getProperty(name)
    } catch (MissingPropertyException ignored) {
        return null
    }
}

Map readJson(File file) {
    return GsonTools.getInstance().fromJson(file.getText('UTF-8'), Map)
}

/** The results whose slide shares the longest end of its path with the image: slides may have moved since the run. */
List findResults(File results, File image) {
    // A result is named after its slide or, for DICOM, the slide's folder. Checking that first spares reading the rest.
    def letters = { String name -> name.replaceAll('[^A-Za-z0-9]', '') }
    def stem = letters(image.name.replaceFirst('\\.[^.]*$', '')).take(40)
    boolean dicom = image.name.toLowerCase().endsWith('.dcm') || !image.name.contains('.')
    def found = []
    for (File folder : results.listFiles().sort()) {
        File file = new File(folder, 'summary.json')
        if (!(dicom || letters(folder.name).startsWith(stem)) || !file.isFile())
            continue
        Map summary = readJson(file)
        File manifest = new File(summary.slide, 'manifest.json')
        String slide = manifest.isFile() ? readJson(manifest).slide : summary.slide
        def theirs = slide.split('[/\\\\]').toList().reverse()
        // QuPath may have opened any file of a DICOM series.
        File ours = dicom ? new File(image.getParentFile(), theirs[0]) : image
        File analysed = new File(slide)
        if (ours.name != theirs[0] || !ours.exists() || (analysed.exists() && analysed.length() != ours.length()))
            continue
        def parts = [theirs, ours.path.split('[/\\\\]').toList().reverse()].transpose()
        found << [folder: folder, summary: summary, shared: parts.takeWhile { it[0] == it[1] }.size()]
    }
    return found.findAll { it.shared == found*.shared.max() }
}
