"""Qlib handlers and the dataset, over the panel."""

from qlib_film.handlers.alpha158 import Alpha158Handler
from qlib_film.handlers.alpha360 import Alpha360Handler
from qlib_film.handlers.dataset import PanelDataset
from qlib_film.handlers.film import FilmHandler

__all__ = ["Alpha158Handler", "Alpha360Handler", "FilmHandler", "PanelDataset"]
