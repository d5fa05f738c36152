package inquiry

import (
	"cmp"
	"context"
	"slices"
	"strings"
)

// Expected is a node that should answer. One machine may be on an asker's list more than once.
type Expected struct {
	// Name and Client are as in a Node. Either may be empty.
	Name, Client string
	// Mute says why the node cannot answer, if that is known. Nobody waits for it then.
	Mute string
}

// Roll is the nodes that should answer.
type Roll struct {
	// Clients are those that Nomad knows.
	Clients []Expected
	Records []Record
}

// Record is a variable that stands for a node.
type Record struct {
	Path string
	// Identify reads it, and returns nil if it stands for none any more. It is called only if no answer
	// has claimed the record, and beside the calls for others.
	Identify func(context.Context) (*Expected, error)
}

// Unanswered is a node whose answer is missing, wholly or in part.
type Unanswered struct {
	Name   string `json:"name"`
	Client string `json:"client,omitempty"`
	Reason string `json:"reason"`
}

// silent is the reason for a node of which nothing more is known.
const silent = "no answer: its agent is stopped, is of an earlier release, or cannot read and write Nomad's variables"

// Compare orders nodes by name.
func (u Unanswered) Compare(o Unanswered) int {
	return cmp.Or(strings.Compare(u.Name, o.Name), strings.Compare(u.Client, o.Client), strings.Compare(u.Reason, o.Reason))
}

// rollCall is what is left of a Roll as the answers come in.
type rollCall struct {
	clients []Expected
	// records has nil for those that have not been identified yet.
	records map[string]*Expected
}

func newRollCall(roll Roll) *rollCall {
	c := &rollCall{clients: slices.Clone(roll.Clients), records: map[string]*Expected{}}
	for _, record := range roll.Records {
		c.records[record.Path] = nil
	}
	return c
}

// sameMachine goes by the names only if it cannot go by the IDs.
func (e Expected) sameMachine(name, client string) bool {
	if e.Client != "" && client != "" {
		return e.Client == client
	}
	return e.Name == name
}

// strike takes a node that has answered off the lists.
func (c *rollCall) strike(n Node) {
	for _, path := range n.Records {
		delete(c.records, path)
	}
	at := slices.IndexFunc(c.clients, func(e Expected) bool { return e.sameMachine(n.Name, n.Client) })
	if at >= 0 {
		c.clients = slices.Delete(c.clients, at, at+1)
	}
}

func (c *rollCall) unidentified() (paths []string) {
	for path, e := range c.records {
		if e == nil {
			paths = append(paths, path)
		}
	}
	return paths
}

// identify takes what Record.Identify has returned.
func (c *rollCall) identify(path string, e *Expected) {
	if e == nil {
		delete(c.records, path)
	} else {
		c.records[path] = e
	}
}

// missing returns each identified machine that has not answered, once.
func (c *rollCall) missing() (missing []Expected) {
	add := func(e Expected) {
		if !slices.ContainsFunc(missing, func(known Expected) bool { return known.sameMachine(e.Name, e.Client) }) {
			missing = append(missing, e)
		}
	}
	// The records come first, since only they know who is mute.
	for _, e := range c.records {
		if e != nil {
			add(*e)
		}
	}
	for _, e := range c.clients {
		add(e)
	}
	return missing
}

// awaited counts the nodes that may still answer, other than those that have been given up on.
func (c *rollCall) awaited(givenUp []Unanswered) int {
	count := len(c.unidentified())
	for _, e := range c.missing() {
		wasSilent := func(u Unanswered) bool { return u.Reason == silent && e.sameMachine(u.Name, u.Client) }
		if e.Mute == "" && !slices.ContainsFunc(givenUp, wasSilent) {
			count++
		}
	}
	return count
}
