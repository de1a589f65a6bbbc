"""Reading slides: the readers, their scale, and finding slides in folders."""
