"""Stores and shows tracks as a task does its own records."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from evo._util.tensors import Tensors
from evo.tasks import drawing
from evo.tasks.boxes import require_boxes
from evo.tasks.classify import Classify
from evo.tasks.context import Context
from evo.tasks.detect import Detect
from evo.tasks.task import Postprocess, Task, as_task, to_builtins

if TYPE_CHECKING:
    import pyarrow as pa


class TrackedTask(Task):
    """Wraps a task that finds boxes. A track is stored as its detection, with an `id` in front."""

    def __init__(self, postprocess: Postprocess | None, attributes: Mapping[str, object]) -> None:
        """`attributes` has the task of each of the tracker's."""
        require_boxes("Tracks, zones and lines", postprocess)
        self._task, self._attributes = as_task(postprocess), attributes

    def __call__(self, outputs: Tensors, context: Context) -> Any:
        return self._task(outputs, context)

    def to_json(self, value: Any) -> Any:
        rows = []
        for track in value:
            [detection] = self._task.to_json([track.detection])
            fields = detection if isinstance(detection, dict) else {}
            own = to_builtins(track._replace(detection=None))
            del own["detection"]
            rows.append(own | {name: field for name, field in fields.items() if name not in own})
            if self._attributes:
                rows[-1]["attributes"] = dict(track.attributes)
        return rows

    def arrow_type(self) -> "pa.DataType | None":
        import pyarrow as pa

        detections = self._task.arrow_type()
        gives_labels = (isinstance(task, Classify | Detect) for task in self._attributes.values())
        if detections is None or not all(gives_labels):
            return None
        fields = [field for field in detections.value_type if field.name != "id"]
        if self._attributes:
            labels = pa.struct([(name, pa.string()) for name in self._attributes])
            fields.append(pa.field("attributes", labels))
        return pa.list_(pa.struct([pa.field("id", pa.int64()), *fields]))

    def describe(self, data: Any) -> str:
        captions = (drawing.caption(f"#{row['id']} {row['label']}", row["score"]) for row in data)
        return ", ".join(captions) or "nothing"
