package cluster

import (
	"maps"
	"os"
	"strings"
	"sync"
	"syscall"

	"nomad-bridge-cni/internal/feature/cluster/topology"
)

// A large cluster has megabytes of peers and lists, and the agent needs them again and again. So a process
// keeps what it has decoded or written, and uses that for as long as the file stays the same. Those values are
// shared, and nobody may change them.
var (
	cachedPeers fileCache[[]topology.Node]
	cachedLists fileCache[*topology.PeerContainers]
)

// fileCache holds the contents of files, by their paths. It is safe for concurrent use.
type fileCache[T any] struct {
	mu    sync.Mutex
	files map[string]cachedFile[T]
}

type cachedFile[T any] struct {
	version fileVersion
	content T
}

// fileVersion changes whenever a file is written or replaced.
type fileVersion struct {
	inode   uint64
	size    int64
	changed syscall.Timespec
}

func versionOf(path string) (version fileVersion, exists bool) {
	info, err := os.Stat(path)
	if err != nil {
		return version, false
	}
	stat := info.Sys().(*syscall.Stat_t)
	return fileVersion{inode: stat.Ino, size: stat.Size, changed: stat.Ctim}, true
}

// get returns a file's content. It calls read unless it has that.
func (c *fileCache[T]) get(path string, read func() (T, error)) (T, error) {
	// The version is taken first. If the file changes meanwhile, the next call reads it again.
	version, exists := versionOf(path)
	c.mu.Lock()
	cached, known := c.files[path]
	c.mu.Unlock()
	if exists && known && cached.version == version {
		return cached.content, nil
	}

	content, err := read()
	if exists && err == nil {
		c.put(path, cachedFile[T]{version, content})
	}
	return content, err
}

// noteWritten takes the content that a file has just been given. The caller still holds the host lock.
func (c *fileCache[T]) noteWritten(path string, content T) {
	if version, exists := versionOf(path); exists {
		c.put(path, cachedFile[T]{version, content})
	}
}

func (c *fileCache[T]) put(path string, file cachedFile[T]) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.files == nil {
		c.files = map[string]cachedFile[T]{}
	}
	c.files[path] = file
}

// forget frees what is kept of the files whose paths start with prefix.
func (c *fileCache[T]) forget(prefix string) {
	c.mu.Lock()
	defer c.mu.Unlock()
	maps.DeleteFunc(c.files, func(path string, _ cachedFile[T]) bool { return strings.HasPrefix(path, prefix) })
}
