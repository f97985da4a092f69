"""Tasks."""

from treadle_plugins.tasks.chats import Chats
from treadle_plugins.tasks.documents import Documents
from treadle_plugins.tasks.generated import Generated
from treadle_plugins.tasks.harness import LMEval
from treadle_plugins.tasks.last_word import LastWord
from treadle_plugins.tasks.multiple_choice import MultipleChoice

__all__ = ["Chats", "Documents", "Generated", "LMEval", "LastWord", "MultipleChoice"]
