"""Finding domains without labels: embed the images, cluster them, and choose how."""
