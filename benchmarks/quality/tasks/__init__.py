"""Continual-learning tasks, on pretrained models small enough for one CPU core."""

from .chat import ChatTask
from .instructions import SuperNITask
from .intents import IntentsTask, NewClassesTask
from .language import LanguageTask
from .task import Task
from .vision import PacsTask, VisionTask

TASKS: dict[str, type[Task]] = {
    "language": LanguageTask,
    "chat": ChatTask,
    "classes": NewClassesTask,
    "intents": IntentsTask,
    "vision": VisionTask,
    "superni": SuperNITask,
    "pacs": PacsTask,
}
