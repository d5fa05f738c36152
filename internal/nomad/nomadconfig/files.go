package nomadconfig

import (
	"errors"
	"io/fs"
	"os"
	"path/filepath"
	"strings"
)

// maxSize is far above any real configuration, and bounds the parser's memory.
const maxSize = 1 << 20

// filesAt returns the files that Nomad reads for one -config argument, in its order.
func filesAt(path string) ([]string, error) {
	info, err := os.Stat(path)
	if err != nil {
		return nil, err
	}
	if !info.IsDir() {
		return []string{path}, nil // whatever its name ends in
	}
	entries, err := os.ReadDir(path) // sorted by name
	if err != nil {
		return nil, err
	}
	var files []string
	for _, entry := range entries {
		extension := filepath.Ext(entry.Name())
		isConfig := extension == ".hcl" || extension == ".json"
		isEditorLock := strings.HasPrefix(entry.Name(), ".#")
		if isConfig && !isEditorLock && !entry.IsDir() {
			files = append(files, filepath.Join(path, entry.Name()))
		}
	}
	return files, nil
}

// readFile returns a file's bytes as they are, because Nomad converts no encoding either.
func readFile(path string) ([]byte, error) {
	info, err := os.Stat(path)
	switch {
	case err != nil:
		return nil, err
	case isNullDevice(info):
		return nil, nil
	case !info.Mode().IsRegular():
		return nil, errors.New("it is not a regular file") // reading a pipe would never end
	case info.Size() > maxSize:
		return nil, errors.New("it is larger than 1 MiB")
	}
	return os.ReadFile(path)
}

// isNullDevice recognises a file that has been switched off with a link to /dev/null.
func isNullDevice(info fs.FileInfo) bool {
	null, err := os.Stat(os.DevNull)
	return err == nil && os.SameFile(info, null)
}
