from treadle.data.tables.cells import cell_text as cell_text
from treadle.data.tables.cells import find_column as find_column
from treadle.data.tables.records import TABLE_SUFFIXES as TABLE_SUFFIXES
from treadle.data.tables.records import Record as Record
from treadle.data.tables.records import Table as Table
from treadle.data.tables.records import read_table as read_table
from treadle.data.tables.records import table_suffix as table_suffix
