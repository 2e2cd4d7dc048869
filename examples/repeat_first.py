"""An expert for POPGym's RepeatFirst, which pays for naming the first card's suit at every step.

pip install popgym
wayfold train --env popgym.envs:popgym-RepeatFirstEasy-v0 --expert repeat_first:expert \
    --out runs/repeat-first
"""

import wayfold

expert = wayfold.Expert.from_task(
    lambda episode: [episode.observations[0]] * len(episode.observations)
)
