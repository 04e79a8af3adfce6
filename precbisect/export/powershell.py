"""One trtexec command as a script for PowerShell 5.1 and later, which every Windows has."""

import re
import subprocess
from collections.abc import Iterable

# PowerShell ends a literal at the typographic quotes too.
_QUOTES = re.compile("['\u2018-\u201b]")
# PowerShell 5.1 passes on quotes in an argument unescaped, so the script writes the command line itself.
# Without the byte order mark it would read the file in the system's code page.
_SCRIPT = """\
\ufeff# {comment}
$ErrorActionPreference = 'Stop'
function Quote([string] $word) {{
    '"' + ($word -replace '(\\\\*)"', '$1$1\\"' -replace '(\\\\+)$', '$1$1') + '"'
}}
$program = if ($env:TRTEXEC) {{ $env:TRTEXEC }} else {{ 'trtexec' }}
$engine = if ($env:ENGINE) {{ $env:ENGINE }} else {{ 'trtexec.engine' }}
$words = @(
    (Quote "--onnx=$(Join-Path $PSScriptRoot '{model}')")
    (Quote "--saveEngine=$engine")
{words}) + @($args | ForEach-Object {{ Quote $_ }})
$start = New-Object Diagnostics.ProcessStartInfo
$start.FileName = (Get-Command $program -CommandType Application | Select-Object -First 1).Path
$start.Arguments = $words -join ' '
$start.WorkingDirectory = $PWD.ProviderPath
$start.UseShellExecute = $false
$process = [Diagnostics.Process]::Start($start)
$process.WaitForExit()
exit $process.ExitCode
"""


def trtexec_script(comment: str, model: str, flags: Iterable[str]) -> str:
    """As in the shell script, `model` lies beside it, and its own arguments are passed on."""
    literals = (_QUOTES.sub(r"\g<0>\g<0>", subprocess.list2cmdline([flag])) for flag in flags)
    return _SCRIPT.format(comment=comment, model=model, words="".join(f"    '{text}'\n" for text in literals))
