"""The user's own components: the code and the files that each depends on, so that an edit is never missed."""

from sweeps.user_code.code import forget_edited_modules, is_built_in
from sweeps.user_code.dependencies import PlugIn, plug_ins_in
from sweeps.user_code.kept_edits import KeptEdits
