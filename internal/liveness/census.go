// Package liveness tells whether containers still run.
package liveness

import (
	"bytes"
	"errors"
	"net/netip"
	"os"
	"path/filepath"
	"strconv"
	"strings"

	"nomad-bridge-cni/internal/model"
	"nomad-bridge-cni/internal/rtnl"
	"nomad-bridge-cni/internal/sandbox"

	"golang.org/x/sys/unix"
)

// Holder is a link in some container that has an address.
type Holder struct {
	Sandbox model.Sandbox
	Link    model.Link
}

// Census is the evidence about containers of which there is no record.
type Census struct {
	Holders map[netip.Addr][]Holder
	// Busy holds the container IDs for which another CNI ADD is running. Their
	// addresses may be leased and not yet configured.
	Busy map[string]bool
}

// TakeCensus looks into every network namespace that the host can reach: those
// that a link or an earlier call made known to the kernel, and those that a
// mount, a thread or an open descriptor holds. Read leases before calling it, so
// that each lease's owner is seen either at work or with its address.
func TakeCensus() (*Census, error) {
	c := &Census{Holders: map[netip.Addr][]Holder{}, Busy: map[string]bool{}}
	processes, err := filepath.Glob("/proc/[0-9]*")
	if err != nil {
		return nil, err
	}
	seen := map[uint64]bool{rtnl.HostInode(): true}
	for _, process := range processes {
		if id, adding := addingFor(process); adding && filepath.Base(process) != strconv.Itoa(os.Getpid()) {
			c.Busy[id] = true
		}
		for _, path := range heldBy(process, seen) {
			register(path, seen)
		}
	}
	// Listing the host's links makes the kernel number every veth peer's namespace.
	if _, err := rtnl.Host.Links(); err != nil {
		return nil, err
	}
	self, err := ownNSID()
	if err != nil {
		return nil, err
	}
	ids, err := rtnl.NSIDs()
	for _, id := range ids {
		if id != self && err == nil {
			err = c.count(id, self)
		}
	}
	if err != nil {
		return nil, err
	}
	return c, nil
}

func ownNSID() (model.NSID, error) {
	fd, err := unix.Open("/proc/thread-self/ns/net", unix.O_RDONLY|unix.O_CLOEXEC, 0)
	if err != nil {
		return model.NoNSID, err
	}
	defer unix.Close(fd)
	// The kernel gives a namespace a number for itself as soon as we list a link
	// whose other end is here, so have it do that first. -1 asks for any number.
	_ = rtnl.SetNSID(fd, model.NoNSID)
	return rtnl.NSIDOf(fd)
}

func (c *Census) count(id, self model.NSID) error {
	addrs, err := rtnl.Namespace(id).Addrs(0)
	if errors.Is(err, os.ErrPermission) {
		return nil // outside our user namespace, so not a container of this host
	}
	for _, a := range addrs {
		if !a.Usable() {
			continue
		}
		link, err := rtnl.Namespace(id).LinkAt(a.Link)
		if err != nil {
			return err
		}
		// A link that hangs off some third namespace belongs to a nested host.
		if link != nil && (link.ParentNS == model.NoNSID || link.ParentNS == self) {
			c.Holders[a.Addr()] = append(c.Holders[a.Addr()], Holder{model.Sandbox{NSID: id}, *link})
		}
	}
	return err
}

func addingFor(process string) (containerID string, adding bool) {
	environ, _ := os.ReadFile(process + "/environ") // the process may have ended
	for variable := range bytes.SplitSeq(environ, []byte{0}) {
		if id, ok := bytes.CutPrefix(variable, []byte("CNI_CONTAINERID=")); ok {
			containerID = string(id)
		}
		adding = adding || string(variable) == "CNI_COMMAND=ADD"
	}
	return containerID, adding
}

// heldBy returns paths to the network namespaces that a process keeps alive.
func heldBy(process string, seen map[uint64]bool) []string {
	paths, _ := filepath.Glob(process + "/task/*/ns/net")
	descriptors, _ := os.ReadDir(process + "/fd")
	for _, fd := range descriptors {
		path := process + "/fd/" + fd.Name()
		// One that was opened through a mount, since removed, reads as "/".
		if target, _ := os.Readlink(path); strings.HasPrefix(target, "net:[") || target == "/" {
			paths = append(paths, path)
		}
	}
	var mounts unix.Stat_t
	if unix.Stat(process+"/ns/mnt", &mounts) != nil || seen[mounts.Ino] {
		return paths
	}
	seen[mounts.Ino] = true
	table, _ := os.ReadFile(process + "/mountinfo")
	for line := range strings.Lines(string(table)) {
		if fields := strings.Fields(line); len(fields) > 4 && strings.HasPrefix(fields[3], "net:[") {
			paths = append(paths, process+"/root"+strings.ReplaceAll(fields[4], `\040`, " "))
		}
	}
	return paths
}

// register gives the namespace at path an model.NSID, by which the census finds it.
// A path that cannot be opened has gone since it was listed.
func register(path string, seen map[uint64]bool) {
	var st unix.Stat_t
	if unix.Stat(path, &st) != nil || st.Mode&unix.S_IFMT == unix.S_IFDIR || seen[st.Ino] {
		return
	}
	fd, err := unix.Open(path, unix.O_RDONLY|unix.O_CLOEXEC|unix.O_NONBLOCK, 0)
	if err != nil {
		return
	}
	defer unix.Close(fd)
	if _, err := sandbox.EnsureNSID(fd); err == nil {
		seen[st.Ino] = true
	}
}

// Container reports whether the link is of the kind that CNI plugins give to
// containers: a bridge port, a routed veth, or a child of one of the host's links.
// The far end of the host's own uplink, if that is a veth, is none.
func (h Holder) Container() bool {
	if h.Link.Kind != "veth" {
		return h.Link.Parent != 0
	}
	peer, _ := rtnl.Host.LinkAt(h.Link.Parent)
	return peer != nil && (peer.Master != 0 || strings.HasPrefix(peer.Name, "veth"))
}

// Open returns a namespace even if it has lost its path.
func Open(s model.Sandbox) (*sandbox.Netns, error) {
	if netns := sandbox.Reopen(s, ""); netns != nil {
		return netns, nil
	}
	processes, _ := filepath.Glob("/proc/[0-9]*")
	seen := map[uint64]bool{}
	for _, process := range processes {
		for _, path := range heldBy(process, seen) {
			netns, _ := sandbox.Open(path) // most are the host's own
			if netns != nil && netns.NSID == s.NSID {
				return netns, nil
			}
			netns.Close()
		}
	}
	return nil, errors.New("no mount or process leads to its network namespace")
}
