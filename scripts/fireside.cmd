@echo off
rem Run fireside from this checkout, after setting up .venv if that is not yet done.
setlocal
set NoDefaultCurrentDirectoryInExePath=1
set "python=python"
for %%p in (py.exe) do if not "%%~$PATH:p"=="" set "python=py -3"
rem Stdin and stdout belong to the command. Under pyenv, python is a batch file, which needs `call`.
call %python% "%~dp0bootstrap.py" "%~1" <nul >&2
if %errorlevel%==9009 echo error: fireside needs Python 3.11 or newer, and none is on the PATH>&2
if not %errorlevel%==0 exit /b 1
endlocal
"%~dp0..\.venv\Scripts\fireside.exe" %*
