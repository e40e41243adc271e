"""Names the files of a write."""

from __future__ import annotations


class FilenameProvider:
    """Override `get_filename_for_task` to choose the names.

    A task that writes several files adds a number to the name, before its extension.
    """

    dataset_uuid: str | None = None
    file_format: str | None = None

    def __init__(self, dataset_uuid: str | None = None, file_format: str | None = None) -> None:
        self.dataset_uuid, self.file_format = dataset_uuid, file_format

    def get_filename_for_task(self, write_uuid: str, task_index: int) -> str:
        """Return a name, relative to the folder, that no other task of this write gets."""
        prefix = f"{self.dataset_uuid}_" if self.dataset_uuid else ""
        extension = f".{self.file_format}" if self.file_format else ""
        return f"{prefix}{write_uuid}_{task_index:06}{extension}"
