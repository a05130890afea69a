"""tilemoe inside other frameworks: a module for each thing that it replaces there."""
