package dropin

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"nomad-bridge-cni/internal/model/config"
	"nomad-bridge-cni/pkg/chain"
)

// DefaultDir is where the links go unless the operator says otherwise.
const DefaultDir = "/opt/cni/drop-in"

// stockRelease is the release of the stock plugins whose steps the drop-in matches.
const stockRelease = "v1.10.0"

// About is what a link prints when run with no command. Nomad takes the first
// version in it for the plugin's, and holds that against stock release numbers.
func About(name string) string {
	return fmt.Sprintf("CNI %s plugin %s equivalent, served by %s v%s", name, stockRelease, config.PluginName, config.Release)
}

// Linked reports whether path is a link to some release of this binary, whose file
// name may end in a version.
func Linked(path string) bool {
	target, err := os.Readlink(path)
	if err != nil {
		return false
	}
	linked, err := os.Stat(path)
	self, selfErr := os.Stat("/proc/self/exe")
	return strings.HasPrefix(filepath.Base(target), config.PluginName) || (err == nil && selfErr == nil && os.SameFile(linked, self))
}

// Real finds the stock plugin that a link stands in for.
func Real(name string, dirs []string) (string, error) {
	return chain.Find(name, slices.DeleteFunc(slices.Clone(dirs), func(dir string) bool { return Linked(filepath.Join(dir, name)) }))
}

// Missing returns the steps that have no working link in dir.
func Missing(dir string) []string {
	return slices.DeleteFunc(slices.Clone(Steps), func(name string) bool {
		_, err := os.Stat(filepath.Join(dir, name))
		return err == nil && Linked(filepath.Join(dir, name))
	})
}

// Install links each step in dir to binary. It replaces no file but our own links.
func Install(dir, binary string) error {
	for _, name := range Steps {
		path := filepath.Join(dir, name)
		if _, err := os.Lstat(path); err == nil && !Linked(path) {
			return fmt.Errorf("%s exists and is not a link to %s; choose a directory of its own, such as %s", path, config.PluginName, DefaultDir)
		}
	}
	if err := os.MkdirAll(dir, 0o755); err != nil { //nolint:gosec // as open as any plugin directory
		return err
	}
	// The bridge step comes last: without it the others pass every call on, while
	// it alone would leave the stock steps' rules outside the record.
	for _, name := range []string{config.TypePortmap, config.TypeFirewall, config.TypeLoopback, config.TypeBridge} {
		temporary := filepath.Join(dir, "."+name)
		_ = os.Remove(temporary) // left by an interrupted install
		if err := os.Symlink(binary, temporary); err != nil {
			return err
		}
		if err := os.Rename(temporary, filepath.Join(dir, name)); err != nil {
			return err
		}
	}
	return nil
}

// unlink deletes our links in dir and returns their paths. The directory stays,
// because Nomad's configuration may still name it.
func unlink(dir string) (removed []string, err error) {
	for _, name := range Steps {
		path := filepath.Join(dir, name)
		if !Linked(path) {
			continue
		}
		if err := os.Remove(path); err != nil && !errors.Is(err, fs.ErrNotExist) {
			return removed, err
		}
		removed = append(removed, path)
	}
	return removed, nil
}
