"""The accuracy figures of docs/models.md. DATA is the folder of real images that it describes."""
