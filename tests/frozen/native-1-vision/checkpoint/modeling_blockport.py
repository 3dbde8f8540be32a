from blockport.transformers import *  # noqa: F403
