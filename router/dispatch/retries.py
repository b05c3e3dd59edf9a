"""How often a choice is tried again. It may be what kills its workers."""

from dataclasses import dataclass, field

from router.dispatch.link import Crash

MAX_HANDOFFS = 2
"""After this many have failed, the decode worker computes the prompt."""
MAX_CRASHES = 10
"""Workers lost under a choice in all."""


@dataclass(slots=True)
class Retries:
    failed_prefills: list[str] = field(default_factory=list)
    crashes: int = 0
    streak: int = 0
    """The crashes since its last token."""
    suspect: bool = False
    """It may have killed a worker. Until its next token, it runs beside no other suspect."""

    @property
    def may_hand_off(self) -> bool:
        return len(self.failed_prefills) < MAX_HANDOFFS

    def count_token(self) -> None:
        self.streak, self.suspect = 0, False

    def count_crash(self, crash: Crash, had_output: bool) -> bool:
        """Returns whether to try again. `had_output` is of the attempt that the crash ended."""
        self.crashes += 1
        self.streak += 1
        if self.suspect or self.crashes >= MAX_CRASHES:
            return False
        # Suspects resume one by one, so a whole batch or a whole queue mustn't be taken for them.
        self.suspect = crash.alone or (crash.seated and not had_output) or self.streak > 1
        return True
