package liveness

import (
	"cmp"
	"context"
	"errors"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"golang.org/x/sys/unix"

	"nomad-bridge-cni/internal/host/sandbox"
)

// The directories in which runtimes mount network namespaces.
const (
	netnsDir       = "/run/netns"
	dockerNetnsDir = "/run/docker/netns"
)

// walker finds paths to network namespaces.
type walker struct {
	visit func(*sandbox.Netns) (more bool)
	stop  func()
	// skip has paths that are not to be opened.
	skip map[string]bool
	// seen has the namespaces that need no further visit, as in "net:[4026531840]".
	seen map[string]bool
	// mountTables has the threads' directories, by their view of the mounts.
	mountTables map[string][]string
	err         error
}

// walk visits the namespaces, other than the host's, to which a path leads at this
// depth, until visit wants no more. It goes on past failures, and returns the first.
func walk(ctx context.Context, depth Depth, visit func(*sandbox.Netns) (more bool)) error {
	ctx, stop := context.WithCancel(ctx)
	defer stop()
	host, err := os.Readlink(ownThread + "/ns/net")
	if err != nil {
		return err
	}
	w := &walker{visit: visit, stop: stop, seen: map[string]bool{host: true}, mountTables: map[string][]string{}}
	w.named(ctx)
	if depth < Everything {
		return w.err
	}
	processes, err := listProcesses()
	w.fail(ownThread, err)
	for _, process := range processes {
		if ctx.Err() == nil {
			w.process(ctx, process)
		}
	}
	// Mounts come last, since few of them lead anywhere new, and they may be remote.
	for view, threads := range w.mountTables {
		for _, thread := range threads {
			w.mounts(ctx, thread)
			if w.mountView(thread) == view {
				break // the thread outlived the look, so the others would show the same mounts
			}
		}
	}
	return w.err
}

// fail notes an error met while reading a thread's files.
func (w *walker) fail(thread string, err error) { w.err = cmp.Or(w.err, unlessGone(thread, err)) }

// open visits the namespace at path, if that is one and has not been seen.
func (w *walker) open(ctx context.Context, thread, path string) {
	if ctx.Err() != nil || w.skip[path] {
		return
	}
	netns, err := sandbox.Open(path)
	if err != nil {
		if !errors.Is(err, sandbox.ErrNotNetns) && !errors.Is(err, sandbox.ErrHostNetns) {
			w.fail(thread, unlessForeign(err))
		}
		return
	}
	defer netns.Close()
	// Each entry of netnsDir counts, since its name may be a container's ID.
	name := procName(netns)
	if w.seen[name] && filepath.Dir(path) != netnsDir {
		return
	}
	w.seen[name] = true
	more := w.visit(netns)
	if !more {
		w.stop()
	}
}

// named visits the namespaces that runtimes have mounted in their usual directories.
func (w *walker) named(ctx context.Context) {
	table, err := readMounts(ownThread)
	w.fail(ownThread, err)
	for _, dir := range []string{netnsDir, dockerNetnsDir} {
		if err := table.checkLocal(dir); err != nil {
			w.fail(ownThread, err)
			continue
		}
		paths, err := listDir(dir)
		w.fail(ownThread, err)
		for _, path := range paths {
			w.open(ctx, ownThread, path)
		}
	}
}

// process visits the namespaces that a process is in or has open, and notes its view of the mounts.
func (w *walker) process(ctx context.Context, process string) {
	threads, err := listDir(process + "/task")
	w.fail(process, err)
	running := "" // the main thread, unless it has ended before the others
	for _, thread := range slices.Insert(threads, 0, process) {
		name := w.readlink(thread, thread+"/ns/net")
		if name == "" {
			continue
		}
		running = cmp.Or(running, thread)
		if !w.seen[name] {
			w.open(ctx, thread, thread+"/ns/net")
		}
		view := w.mountView(thread)
		w.mountTables[view] = append(w.mountTables[view], thread)
	}
	if running == "" {
		return
	}
	descriptors, err := listDir(running + "/fd")
	w.fail(running, err)
	for _, path := range descriptors {
		// A namespace that was opened through a mount, since removed, reads as "/".
		name := w.readlink(running, path)
		newNamespace := strings.HasPrefix(name, "net:[") && !w.seen[name]
		if newNamespace || name == "/" {
			w.open(ctx, running, path)
		}
	}
}

// mounts visits the namespaces that are mounted in a thread's view. It passes over a mount that
// another covers. If nothing else holds its namespace, then no process is in it and none can enter.
func (w *walker) mounts(ctx context.Context, thread string) {
	if ctx.Err() != nil {
		return
	}
	table, err := readMounts(thread)
	w.fail(thread, err)
	for path, name := range table.namespaces {
		if w.seen[name] {
			continue
		}
		if err := table.checkLocal(path); err != nil {
			w.fail(thread, err)
			continue
		}
		w.open(ctx, thread, thread+"/root"+path)
	}
}

// mountView is the same for threads that see the same mounts.
func (w *walker) mountView(thread string) string {
	return w.readlink(thread, thread+"/ns/mnt") + w.readlink(thread, thread+"/root")
}

func (w *walker) readlink(thread, path string) string {
	target, err := os.Readlink(path)
	if !errors.Is(err, unix.ENAMETOOLONG) { // some file deep in a tree
		w.fail(thread, err)
	}
	return target
}
