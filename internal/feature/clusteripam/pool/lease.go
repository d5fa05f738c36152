package pool

import (
	"fmt"
	"net/netip"
	"regexp"
	"strings"
	"time"
)

// Lease is an address that is held, reserved for a name, or both.
type Lease struct {
	Name   Name   `json:"name,omitzero"`
	Holder Holder `json:"holder,omitzero"`
}

// Held reports whether someone may be using the address.
func (l Lease) Held() bool { return l.Holder.Claim != "" }

// stored returns the lease as a block has it.
func (l Lease) stored() Lease { return Lease{Name: l.Name, Holder: l.Holder.stored()} }

// Name is the name of an address, within a Nomad namespace.
type Name struct {
	Namespace string `json:"namespace"`
	Label     string `json:"label"`
}

var (
	validNamespace = regexp.MustCompile(`^[A-Za-z0-9-]{1,128}$`)
	validLabel     = regexp.MustCompile(`^[A-Za-z0-9][A-Za-z0-9_.-]{0,62}$`)
)

// NewName checks the parts of a name.
func NewName(namespace, label string) (Name, error) {
	switch {
	case !validNamespace.MatchString(namespace):
		return Name{}, fmt.Errorf("%.60q is not a Nomad namespace; use letters, digits and dashes", namespace)
	case !validLabel.MatchString(label):
		return Name{}, fmt.Errorf("%.80q is not a name; use up to 63 letters, digits, dots, dashes and underscores, like db-0", label)
	}
	return Name{namespace, label}, nil
}

// IsZero reports whether there is no name.
func (n Name) IsZero() bool { return n == Name{} }

func (n Name) String() string { return n.Namespace + "/" + n.Label }

// Attachment is what a runtime adds and deletes. It is unique on one node only.
type Attachment struct {
	ContainerID string `json:"container"`
	IfName      string `json:"ifName"`
}

// Holder says who uses an address.
type Holder struct {
	// Claim is the holder's identity: a random token for one ADD on one node. Host
	// names and container IDs may be repeated across a cluster, so they are labels.
	Claim string `json:"claim"`
	Attachment
	Node string `json:"node"`
	// Job is "namespace/ID". It is set only if Nomad knew the container ID as an
	// allocation's, and only such a holder is ever taken for stopped.
	Job string `json:"job,omitempty"`
	// Since is for people to read. Clocks step and differ, so it decides nothing.
	Since time.Time `json:"since"`
}

// IsAllocation reports whether ContainerID is the ID of a Nomad allocation.
func (h Holder) IsAllocation() bool { return h.Job != "" }

func (h Holder) String() string {
	if h.IsAllocation() {
		return fmt.Sprintf("allocation %s of job %s on %s", h.ContainerID, h.Job, h.Node)
	}
	return fmt.Sprintf("container %s on %s", h.ContainerID, h.Node)
}

// stored bounds the labels, so that a full block fits its variable and prints safely.
func (h Holder) stored() Holder {
	h.ContainerID = label(h.ContainerID)
	h.IfName = label(h.IfName)
	h.Node = label(h.Node)
	h.Job = label(h.Job)
	h.Since = h.Since.UTC().Truncate(time.Second)
	return h
}

func label(text string) string {
	text = strings.Map(func(r rune) rune {
		if r < ' ' || r > '~' || strings.ContainsRune(`"\<>&`, r) { // JSON would lengthen these
			return '?'
		}
		return r
	}, text)
	return text[:min(len(text), 128)]
}

// Claim is a node's own record of one ADD.
type Claim struct {
	Lease
	// Netns is the path that the runtime gave.
	Netns string `json:"netns"`
	// Blocks lists every block that may hold, or come to hold, a lease of the claim.
	Blocks []netip.Addr `json:"blocks"`
	// Addrs is the result of the ADD. It is empty until the ADD has succeeded.
	Addrs []netip.Addr `json:"addresses,omitempty"`
}
