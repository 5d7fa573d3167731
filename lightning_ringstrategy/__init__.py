from lightning_ringstrategy.backend.registration import register
from lightning_ringstrategy.options import RingOptions

register()
