"""What is known of a slide: its survey, its heatmap, its regions and its label. No file is read here."""
