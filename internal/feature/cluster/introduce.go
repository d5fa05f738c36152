package cluster

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"net"
	"os"
	"path/filepath"
	"time"

	"nomad-bridge-cni/internal/core/duty"
	"nomad-bridge-cni/internal/host/ledger"
	"nomad-bridge-cni/internal/linux/pace"
	"nomad-bridge-cni/internal/model"
	"nomad-bridge-cni/internal/model/cnierr"
	"nomad-bridge-cni/internal/model/plan"
)

// Under a policy a node judges a connection by what it knows of both ends. So before a container is
// opened, the agent first writes it to the servers, and then reads what all other nodes have written.
// Of any two containers, the node of the later one has therefore heard of both, however far the other
// node lags behind. A reused address can then pass for its former job at one end at most.

// Request is what a call asks of the agent: one JSON value on the network's socket.
type Request struct {
	// Arrival is the container to list, for as long as the connection stays open. Without one, the
	// node is about to come under a policy, and the agent is to get the lists of all other nodes.
	Arrival *Arrival `json:"arrival,omitempty"`
}

// Arrival is a container that has its addresses, and is still closed.
type Arrival struct {
	model.Container
	Ports model.Ports `json:"ports"`
}

// Reply is the agent's answer to a Request.
type Reply struct {
	// Failure is empty if the agent has done it.
	Failure string `json:"failure,omitempty"`
	// Silent names the nodes whose lists have not come in time. It answers a request with no Arrival.
	Silent []string `json:"silent,omitempty"`
}

// SocketPath returns where the agent takes requests for a network. A socket's path has no room for
// every network's name.
func SocketPath(network string) string {
	return filepath.Join(StatusDir, ledger.HashedName(network)+".sock")
}

// Introduce has the agent list a new container, and waits until the other nodes can know it. The
// caller calls done once the container has its record, or has failed.
func (Feature) Introduce(ctx context.Context, store ledger.Store, rec *model.Attachment) (done func(), err error) {
	arrival := Arrival{Container: model.Container{Addrs: rec.Addrs(), Job: rec.Job.Identity()}, Ports: rec.Ports}
	conn, _, err := askAgent(ctx, rec.Network.Name, Request{Arrival: &arrival})
	switch {
	case err == nil:
		return func() { _ = conn.Close() }, nil
	case FilesIn(store).WasIntroduced(rec.Network.Name, arrival.Container):
		return func() {}, nil
	}
	return nil, cnierr.Retry.Errorf("network %s is under a policy, so the other nodes must know of a container before it starts: %w",
		rec.Network.Name, err)
}

// LearnPeers has the agent get the other nodes' containers, before a network comes under a policy.
func (Feature) LearnPeers(ctx context.Context, network string) error {
	if !duty.AgentRuns() {
		return errNoAgent
	}
	conn, reply, err := askAgent(ctx, network, Request{})
	if err != nil {
		return err
	}
	_ = conn.Close()
	if len(reply.Silent) == 0 {
		return nil
	}
	const mostNames = 20
	names := reply.Silent[:min(len(reply.Silent), mostNames)]
	return fmt.Errorf("network %s: %d of the other nodes have not listed their containers, among them %q; run `%s` there",
		network, len(reply.Silent), names, startAgent)
}

var (
	errNoAgent     = errors.New(agentName + " does not run, or has not taken the network up; run `" + startAgent + "`, or reload it")
	errAgentSilent = errors.New(agentName + " has not got through to Nomad's servers in time; `" + agentName + " nodes` says why")
)

// askAgent repeats a request until the agent has done it, or plan.AgentWait is over. It returns the
// open connection.
func askAgent(ctx context.Context, network string, request Request) (*net.UnixConn, Reply, error) {
	const pause = 200 * time.Millisecond
	ctx, cancel := context.WithTimeout(ctx, plan.AgentWait)
	defer cancel()

	var cause error
	for {
		conn, reply, err := askOnce(ctx, network, request)
		if err == nil {
			return conn, reply, nil
		}
		// An attempt that the deadline has cut short tells less than the one before it.
		if cause == nil || !errors.Is(err, errAgentSilent) {
			cause = err
		}
		if !pace.Sleep(ctx, pause) {
			return nil, Reply{}, cause
		}
	}
}

func askOnce(ctx context.Context, network string, request Request) (*net.UnixConn, Reply, error) {
	conn, err := net.DialUnix("unix", nil, &net.UnixAddr{Name: SocketPath(network)})
	if err != nil {
		return nil, Reply{}, errNoAgent
	}
	stop := context.AfterFunc(ctx, func() { _ = conn.SetDeadline(time.Now()) })
	defer stop()

	var reply Reply
	err = json.NewEncoder(conn).Encode(request)
	if err == nil {
		err = json.NewDecoder(conn).Decode(&reply)
	}
	switch {
	case errors.Is(err, os.ErrDeadlineExceeded):
		err = errAgentSilent
	case err != nil:
		err = errNoAgent
	case reply.Failure != "":
		err = fmt.Errorf("%s reports: %s", agentName, reply.Failure)
	default:
		return conn, reply, nil
	}
	_ = conn.Close()
	return nil, Reply{}, err
}
