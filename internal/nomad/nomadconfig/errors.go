package nomadconfig

import (
	"bytes"
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"
	"strings"

	"github.com/hashicorp/hcl/hcl/parser"
)

// FileError says why a file or a directory could not be used.
type FileError struct {
	File string
	// Line and Column count from 1. They are 0 if the fault has no place in the file.
	Line, Column int
	Cause        string
}

func (f *FileError) Error() string {
	if f.Line == 0 {
		return fmt.Sprintf("%s: %s", f.File, f.Cause)
	}
	return fmt.Sprintf("%s:%d:%d: %s", f.File, f.Line, f.Column, f.Cause)
}

func unreadable(path string, err error) *FileError {
	withPath, hasPath := errors.AsType[*fs.PathError](err)
	if hasPath {
		err = withPath.Err
	}
	return &FileError{File: path, Cause: err.Error()}
}

// unparsable finds the place in text that an error of parse is about.
func unparsable(path string, text []byte, err error) *FileError {
	if hasByteOrderMark(text) {
		const cause = "Nomad reads only UTF-8 without a byte order mark, and this file starts with one"
		return &FileError{File: path, Line: 1, Column: 1, Cause: cause}
	}
	placed, isPlaced := errors.AsType[*parser.PosError](err)
	if isPlaced {
		return &FileError{File: path, Line: placed.Pos.Line, Column: placed.Pos.Column, Cause: placed.Err.Error()}
	}

	// The library's JSON scanner gives the place only as the start of its message.
	fault := &FileError{File: path}
	_, scanErr := fmt.Sscanf(err.Error(), "%d:%d:", &fault.Line, &fault.Column)
	if scanErr == nil {
		_, fault.Cause, _ = strings.Cut(err.Error(), ": ")
		return fault
	}

	// Its JSON parser gives no place at all, but the standard one does.
	isJSON := bytes.HasPrefix(bytes.TrimSpace(text), []byte("{"))
	syntax, isSyntax := errors.AsType[*json.SyntaxError](json.Unmarshal(text, new(json.RawMessage)))
	if isJSON && isSyntax {
		before := text[:syntax.Offset-1]
		line := bytes.Count(before, []byte("\n")) + 1
		column := len(before) - bytes.LastIndexByte(before, '\n')
		return &FileError{File: path, Line: line, Column: column, Cause: syntax.Error()}
	}
	return &FileError{File: path, Cause: err.Error()}
}

// hasByteOrderMark recognises the marks of UTF-8 and UTF-16, which editors do not show.
func hasByteOrderMark(text []byte) bool {
	return bytes.HasPrefix(text, []byte("\ufeff")) || bytes.HasPrefix(text, []byte("\xff\xfe")) || bytes.HasPrefix(text, []byte("\xfe\xff"))
}
