from django.db import models


class Maker(models.Model):
    name = models.TextField()


class Product(models.Model):
    maker = models.ForeignKey(Maker, models.CASCADE)
    name = models.TextField()


class Visit(models.Model):
    """It is not watched."""
