"""Decoding only the part of a JPEG that a crop needs, and recoding one into tiles.

Ordinary baseline files go through our own kernels, in this order: `layout` reads the header,
`stream` copies the wanted bits, `entropy` decodes them into tokens with the `tables`, `units` puts
those into blocks, and `idct` and `samples` make the pixels, which equal libjpeg-turbo's bit for
bit. `decode` leaves every other file, and any that is damaged, to that library.
"""
