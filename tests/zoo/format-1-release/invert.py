def invert(image):
    return 255 - image
