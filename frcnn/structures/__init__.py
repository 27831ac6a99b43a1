"""The objects in an image, and their geometry: instances, transforms, box arithmetic and box coders."""
