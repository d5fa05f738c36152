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

// defaultDir is where the links go unless the operator says otherwise.
const defaultDir = "/opt/cni/drop-in"

// isOurLink reports whether path is a link to this binary, or to another release of it, whose file
// name may end in a version.
func isOurLink(path string) bool {
	target, err := os.Readlink(path)
	if err != nil {
		return false
	}
	return strings.HasPrefix(filepath.Base(target), config.PluginName) || isThisBinary(path)
}

func isThisBinary(path string) bool {
	file, err := os.Stat(path)
	if err != nil {
		return false
	}
	self, err := os.Stat("/proc/self/exe")
	return err == nil && os.SameFile(file, self)
}

// findStock finds the stock plugin that a link stands in for.
func findStock(name string, dirs []string) (string, error) {
	hasOurLink := func(dir string) bool { return isOurLink(filepath.Join(dir, name)) }
	return chain.Find(name, slices.DeleteFunc(slices.Clone(dirs), hasOurLink))
}

// missingLinks returns the stock plugins that have no working link in dir.
func missingLinks(dir string) []string {
	return slices.DeleteFunc(slices.Clone(stockPlugins), func(name string) bool {
		path := filepath.Join(dir, name)
		_, err := os.Stat(path)
		return err == nil && isOurLink(path)
	})
}

// makeLinks links each stock plugin's name in dir to binary. It replaces no file but our own links.
func makeLinks(dir, binary string) error {
	for _, name := range stockPlugins {
		path := filepath.Join(dir, name)
		if _, err := os.Lstat(path); err == nil && !isOurLink(path) {
			return fmt.Errorf("%s exists and is not a link to %s; choose a directory of its own, such as %s",
				path, config.PluginName, defaultDir)
		}
	}
	if err := os.MkdirAll(dir, 0o755); err != nil { //nolint:gosec // as open as any plugin directory
		return err
	}
	// The link for bridge comes last. Without it the other links pass every call on, while it alone
	// would leave the rules of stock firewall and portmap outside the record.
	for _, name := range []string{config.TypePortmap, config.TypeFirewall, config.TypeLoopback, config.TypeBridge} {
		temporary := filepath.Join(dir, "."+name)
		_ = os.Remove(temporary) // An interrupted install may have left it.
		if err := os.Symlink(binary, temporary); err != nil {
			return err
		}
		if err := os.Rename(temporary, filepath.Join(dir, name)); err != nil {
			return err
		}
	}
	return nil
}

// deleteLinks deletes our links in each directory, and returns their paths. The directories stay,
// because Nomad's configuration may still name them.
func deleteLinks(dirs []string) (deleted []string, err error) {
	for _, dir := range dirs {
		paths, dirErr := deleteLinksIn(dir)
		deleted = append(deleted, paths...)
		err = errors.Join(err, dirErr)
	}
	return deleted, err
}

func deleteLinksIn(dir string) (deleted []string, err error) {
	for _, name := range stockPlugins {
		path := filepath.Join(dir, name)
		if !isOurLink(path) {
			continue
		}
		if err := os.Remove(path); err != nil && !errors.Is(err, fs.ErrNotExist) {
			return deleted, err
		}
		deleted = append(deleted, path)
	}
	return deleted, nil
}
