package docker

import (
	"bytes"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net"
	"net/url"
	"path/filepath"
	"slices"
	"strings"
	"time"
)

// Socket is the path of a daemon's API.
type Socket string

// DefaultSocket is where the daemon listens unless it is told otherwise.
const DefaultSocket Socket = "/var/run/docker.sock"

const (
	allocationLabel = "com.hashicorp.nomad.alloc_id"
	patience        = 10 * time.Second
)

// Allocation is a Nomad allocation that has a running container.
type Allocation struct {
	ID string
	// Paused says that the container which holds its network namespace runs.
	Paused bool
	// Tasks counts its other running containers.
	Tasks int
}

// PauseContainer returns the name of the container that holds an allocation's network namespace.
func PauseContainer(allocID string) string { return "nomad_init_" + allocID }

// Allocations lists the allocations that have a running container.
func (s Socket) Allocations(ctx context.Context) ([]Allocation, error) {
	containers, err := get[[]struct {
		Names  []string
		Labels map[string]string
	}](ctx, s, "/containers/json?filters="+url.QueryEscape(`{"label":["`+allocationLabel+`"]}`))
	var allocs []Allocation
	for _, c := range containers {
		id := c.Labels[allocationLabel]
		at := slices.IndexFunc(allocs, func(a Allocation) bool { return a.ID == id })
		if at < 0 {
			at = len(allocs)
			allocs = append(allocs, Allocation{ID: id})
		}
		if slices.Contains(c.Names, "/"+PauseContainer(id)) {
			allocs[at].Paused = true
		} else {
			allocs[at].Tasks++
		}
	}
	return allocs, err
}

// IsNetns reports whether a path is like those at which a daemon mounts namespaces.
func IsNetns(path string) bool {
	const shortID = 12
	dir, name := filepath.Split(path)
	return strings.HasSuffix(dir, "/netns/") && len(name) >= shortID && strings.Trim(name, "0123456789abcdef") == ""
}

// ErrNoContainer is the daemon's answer about a container that has been removed.
var ErrNoContainer = errors.New("no such container")

// Netns returns the path of the network namespace that an allocation's pause container has
// now, or "" if that does not run.
func (s Socket) Netns(ctx context.Context, allocID string) (string, error) {
	c, err := get[struct {
		State           struct{ Running bool }
		NetworkSettings struct{ SandboxKey string }
	}](ctx, s, "/containers/"+url.PathEscape(PauseContainer(allocID))+"/json")
	if !c.State.Running {
		return "", err
	}
	return c.NetworkSettings.SandboxKey, err
}

// get makes one request. It speaks HTTP/1.0, where the answer is simply all that the connection yields.
func get[T any](ctx context.Context, s Socket, path string) (answer T, err error) {
	ctx, cancel := context.WithTimeout(ctx, patience)
	defer cancel()
	conn, err := (&net.Dialer{}).DialContext(ctx, "unix", string(s))
	if err != nil {
		return answer, err
	}
	defer conn.Close()
	stopWatching := context.AfterFunc(ctx, func() { _ = conn.SetDeadline(time.Now()) })
	defer stopWatching()
	if _, err := fmt.Fprintf(conn, "GET %s HTTP/1.0\r\nHost: docker\r\n\r\n", path); err != nil {
		return answer, err
	}
	response, err := io.ReadAll(conn)
	if err != nil {
		return answer, err
	}
	head, body, _ := bytes.Cut(response, []byte("\r\n\r\n"))
	if bytes.HasPrefix(head, []byte("HTTP/1.0 404 ")) && bytes.Contains(bytes.ToLower(body), []byte(ErrNoContainer.Error())) {
		return answer, ErrNoContainer
	}
	if !bytes.HasPrefix(head, []byte("HTTP/1.0 200 ")) {
		return answer, fmt.Errorf("the daemon at %s answers %.200q", s, bytes.TrimSpace(body))
	}
	return answer, json.Unmarshal(body, &answer)
}
