"""The work that every engine does with a whole model."""

from enum import Enum

PROMPT_TOKENS = 512
TURN_TOKENS = 128
ANSWER_TOKENS = 32
SEQUENCES = 8
REPEATS = 3  # Short work keeps the best of this many runs in a round. Work at depth runs once.


class Work(Enum):
    """Each value is a title, in which `depth` stands for the length of the long prompt."""

    PROMPT = f"a prompt of {PROMPT_TOKENS} tokens"
    LONG_PROMPT = "a long prompt, of {depth} tokens"
    NEXT_TURN = f"{TURN_TOKENS} more tokens after {{depth}}"
    TOKEN = "one token"
    DEEP_TOKEN = "one token after {depth}"
    BATCH = f"{SEQUENCES} sequences of unequal lengths"


Rates = dict[Work, float]  # in tokens a second
