from .lqr import SignOfLQR as SignOfLQR
from .lqr import tuned_lqr as tuned_lqr
from .protocols import PROTOCOLS as PROTOCOLS
from .protocols import Score as Score
from .protocols import score as score
