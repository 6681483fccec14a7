class Bags:
    pass
