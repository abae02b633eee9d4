"""The sheets of a workbook, such as Excel's .xlsx."""

from pathlib import Path

from modekit.core.errors import InputError
from modekit.core.files import open_bytes

SUFFIXES = (".xlsx", ".xlsm", ".xlsb", ".xls", ".ods")


def read_sheets(path: Path) -> dict[str, list[list[object]]]:
    """The rows of each visible sheet, from its first. Merged cells all have the value shown."""
    from python_calamine import CalamineError, CalamineWorkbook, SheetTypeEnum, SheetVisibleEnum

    sheets = {}
    try:
        with open_bytes(path) as file, CalamineWorkbook.from_filelike(file) as book:
            for about in book.sheets_metadata:
                if (about.typ, about.visible) != (
                    SheetTypeEnum.WorkSheet,
                    SheetVisibleEnum.Visible,
                ):
                    continue
                sheet = book.get_sheet_by_name(about.name)
                rows: list[list[object]] = list(map(list, sheet.to_python(skip_empty_area=False)))
                for (top, left), (bottom, _) in sheet.merged_cell_ranges or []:
                    for row in rows[top + 1 : bottom + 1]:
                        row[left : left + 1] = rows[top][left : left + 1]
                sheets[about.name] = rows
    except CalamineError as error:
        raise InputError(f"{path} is damaged, locked or no workbook: {error}.") from error
    return sheets
