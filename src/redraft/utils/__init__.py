"""Checks of settings, files, devices and identities, which every other package uses."""
