"""A task is known by the inputs that a request comes with, and by the kind of its ControlNets.

Its name is that of its pictures in `PICTURE_TASKS`, followed by its further inputs, as in
`image+last_image` or `video+mask_video`.
"""

import itertools
from collections.abc import Collection, Iterator

from stages.media.fields import FURTHER_INPUTS, INPUTS, keyword_for

PICTURE_TASKS = {
    "text": (),
    "image": ("image",),
    "mask": ("image", "mask_image"),
    "control": ("control_image",),
    "control+image": ("image", "control_image"),
    "control+mask": ("image", "mask_image", "control_image"),
    "control+union": ("control_image",),
    "control+union+image": ("image", "control_image"),
    "control+union+mask": ("image", "mask_image", "control_image"),
}


def inputs_of(task: str) -> tuple[str, ...]:
    words = task.split("+")
    pictures = "+".join(word for word in words if word not in FURTHER_INPUTS) or "text"
    return *PICTURE_TASKS[pictures], *(word for word in words if word in FURTHER_INPUTS)


def task_of(inputs: Collection[str]) -> str:
    pictures = {field for field in inputs if field not in FURTHER_INPUTS}
    name = next(name for name, own in PICTURE_TASKS.items() if set(own) == pictures)
    further = [field for field in FURTHER_INPUTS if field in inputs]
    return "+".join(further if further and not pictures else [name, *further])


def tasks_in(parameters: Collection[str]) -> Iterator[str]:
    """Name each task that a signature has the keywords for, those with fewer inputs first."""
    taken = {field for field in INPUTS if keyword_for(field, parameters)}
    further = [field for field in FURTHER_INPUTS if field in taken]
    pictures = [own for own in dict.fromkeys(PICTURE_TASKS.values()) if taken.issuperset(own)]
    for count in range(len(further) + 1):
        for some, own in itertools.product(itertools.combinations(further, count), pictures):
            inputs = {*own, *some}
            if all(INPUTS[field].needs in (None, *inputs) for field in some):
                yield task_of(inputs)


def keywords_of(task: str, parameters: Collection[str]) -> dict[str, str]:
    """A pipeline whose only picture is for its ControlNet may call that `image`."""
    return {field: keyword_for(field, parameters) or "image" for field in inputs_of(task)}
