package conflist

import (
	"bytes"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"nomad-bridge-cni/internal/model/config"
)

// Read parses what r holds, under the name path.
func Read(schema config.Schema, path string, r io.Reader) (*File, error) {
	data, err := io.ReadAll(io.LimitReader(r, config.MaxInput+1))
	if err != nil {
		return nil, err
	}
	return Parse(schema, path, data), nil
}

// Open parses a file.
func Open(schema config.Schema, path string) (*File, error) {
	file, err := os.Open(path)
	if err != nil {
		return nil, err
	}
	defer file.Close()
	return Read(schema, path, file)
}

// Load returns the files in dirs that Nomad would load, or that look as if they
// were meant for it, in Nomad's order. A missing directory holds none.
func Load(schema config.Schema, dirs []string) ([]*File, error) {
	var files, strays []*File
	for _, dir := range dirs {
		entries, err := os.ReadDir(dir)
		if err != nil && !errors.Is(err, fs.ErrNotExist) {
			return nil, err
		}
		for _, entry := range entries {
			path := filepath.Join(dir, entry.Name())
			nomadLoads := slices.Contains([]string{".conflist", ".conf", ".json"}, filepath.Ext(path))
			switch {
			case entry.IsDir():
			case nomadLoads:
				f := loadFile(schema, path)
				keep := f.checkName(files)
				if keep {
					files = append(files, f)
				}
			case !setAside(entry.Name()):
				strays = append(strays, loadFile(schema, path))
			}
		}
	}
	for _, f := range strays {
		if len(f.Plugins) > 0 && !slices.ContainsFunc(files, func(o *File) bool { return o.Name == f.Name }) {
			f.Faults = []Fault{{Kind: Ignored, Cause: "Nomad reads only files that end in .conflist, .conf or .json", Fix: f.rename()}}
			files = append(files, f)
		}
	}
	return files, nil
}

// setAside reports whether a file's name says that it is not meant to be loaded.
func setAside(name string) bool {
	return strings.HasPrefix(name, ".") || slices.ContainsFunc(
		[]string{"~", ".bak", ".old", ".orig", ".off", "disabled", ".example", ".sample", ".dpkg-", ".rpm", ".tmp"},
		func(mark string) bool { return strings.Contains(name, mark) })
}

func loadFile(schema config.Schema, path string) *File {
	var f *File
	info, err := os.Stat(path)
	if err == nil && !info.Mode().IsRegular() {
		err = errors.New("it is not a regular file") // reading a pipe would never end
	}
	if err == nil {
		f, err = Open(schema, path)
	}
	if err != nil {
		fault := Fault{Kind: Unloadable, Cause: "cannot read it: " + err.Error(), Fix: "make it readable, or remove it"}
		return &File{Path: path, Faults: []Fault{fault}}
	}
	if f.Network != nil {
		f.Network.Dir = filepath.Dir(path)
	}
	switch list := filepath.Ext(path) == ".conflist"; {
	case list && f.single:
		f.fail(Unloadable, "type", "a .conflist file must hold a list of plugins, and this holds a single one", f.rename())
	case !list && !f.single && len(f.Plugins) > 0:
		f.fail(Unloadable, "plugins", "a list of plugins must be in a file that ends in .conflist", f.rename())
	}
	return f
}

// rename returns the command that gives the file the extension that its content needs.
func (f *File) rename() string {
	stem := strings.TrimSuffix(f.Path, filepath.Ext(f.Path))
	extension := ".conflist"
	if f.single {
		extension = ".conf"
	}
	return fmt.Sprintf("mv -n %s %s", Quote(f.Path), Quote(strings.TrimSuffix(stem, extension)+extension))
}

// checkName notes that an earlier file has f's name, and reports whether f is
// worth keeping: a copy in another runtime's directory is not.
func (f *File) checkName(earlier []*File) bool {
	i := slices.IndexFunc(earlier, func(o *File) bool { return o.Name == f.Name })
	if i < 0 || f.Name == "" {
		return true
	}
	first := earlier[i]
	isCopy := filepath.Dir(first.Path) != filepath.Dir(f.Path) && bytes.Equal(first.doc.text, f.doc.text)
	if first.Path == f.Path || isCopy {
		return false
	}
	f.fail(Duplicate, "name", fmt.Sprintf("%s already defines network %q, and only the first file counts", first.Path, f.Name),
		"remove one of the files, or give each network its own name")
	return true
}

// Quote makes text one word of a command that the operator may paste into a shell.
func Quote(text string) string {
	const plain = "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789/._-:,@"
	if text != "" && strings.Trim(text, plain) == "" {
		return text
	}
	return "'" + strings.ReplaceAll(text, "'", `'\''`) + "'"
}
