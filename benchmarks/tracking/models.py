from django.db import models


class Maker(models.Model):
    name = models.TextField()


class Category(models.Model):
    name = models.TextField()


class Product(models.Model):
    name = models.TextField()
    price = models.IntegerField()
    maker = models.ForeignKey(Maker, models.CASCADE)
    category = models.ForeignKey(Category, models.CASCADE)


class Review(models.Model):
    text = models.TextField()
    product = models.ForeignKey(Product, models.CASCADE)
