"""The pages for people: `report.html` for a slide and `index.html` for a run. Neither needs a server or a network."""
