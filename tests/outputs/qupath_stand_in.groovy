/*
 * Runs the import script against stand-ins for the few QuPath calls that it makes. This tests our logic, not QuPath.
 * Arguments: the script, and a JSON list of steps. Prints a line of JSON for each step.
 */

import groovy.json.JsonOutput
import groovy.json.JsonSlurper

def loader = new GroovyClassLoader()
def qp = loader.parseClass('''package qupath.lib.scripting
class QP { static currentImageData, projectEntry, project }''')
loader.parseClass('''package qupath.lib.scripting
class ScriptAttributes { static final String ARGS = "args", FILE_PATH = "qupath.script.file" }''')
loader.parseClass('''package qupath.lib.io
class GsonTools {
    static getInstance() { new GsonTools() }
    def fromJson(String text, Class type) { new groovy.json.JsonSlurper().parseText(text) }
}''')
def pathIO = loader.parseClass('''package qupath.lib.io
class PathIO {
    enum GeoJsonExportOptions { FEATURE_COLLECTION }
    static void exportObjectsAsGeoJSON(File file, Collection objects, GeoJsonExportOptions... options) {
        file.text = groovy.json.JsonOutput.toJson(objects*.pathClass)
    }
    static List readObjects(File file) {
        new groovy.json.JsonSlurper().parse(file).features.collect {
            def about = it["properties"], corner = it.geometry.coordinates.flatten()
            new PathObject(name: about.name, pathClass: about.classification?.name, kind: about.objectType,
                           ROI: new Roi(boundsX: corner[0], boundsY: corner[1]))
        }
    }
}
class Roi { double area, boundsX, boundsY; boolean isArea() { true } }
class PathObject { String name, pathClass, kind; Roi ROI; boolean locked; Map metadata = [:]
                   boolean isAnnotation() { kind == 'annotation' } }''')

class Hierarchy {
    List objects = []
    List getAllObjects(boolean withRoot) { objects }
    void addObjects(Collection added) { objects.addAll(added) }
    void removeObjects(Collection removed, boolean keepChildren) { objects.removeAll(removed) }
}
class Server { List URIs; int width, height }
class ImageData { Server server; Hierarchy hierarchy }
class Entry { Map metadata = [:]; void syncChanges() {} }

def scripts = [args[0], args[0].replace('import-into', 'export-from')].collect { loader.parseClass(new File(it).text) }
def hierarchies = [:].withDefault { new Hierarchy() }
for (step in new JsonSlurper().parse(new File(args[1]))) {
    def hierarchy = hierarchies[step.image], out = new StringWriter()
    if (step.reclassify)
        hierarchy.objects.find { it.kind == 'annotation' }.pathClass = step.reclassify
    def server = new Server(URIs: [new File(step.image).toURI()], width: step.width ?: 1500, height: step.height ?: 1200)
    qp.currentImageData = new ImageData(server: server, hierarchy: hierarchy)
    qp.project = qp.projectEntry = new Entry()
    scripts[step.export ? 1 : 0].newInstance(new Binding('qupath.script.file': args[0], out: new PrintWriter(out))).run()
    println JsonOutput.toJson([
        said: out.toString(),
        entry: qp.projectEntry.metadata['wsi-engine'],
        regions: hierarchy.objects.findAll { it.kind == 'annotation' }*.pathClass,
        tiles: hierarchy.objects.count { it.kind == 'tile' },
    ])
}
