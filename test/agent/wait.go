package agent

import (
	"errors"
	"fmt"
	"regexp"
	"slices"
	"strings"
	"time"

	"github.com/hashicorp/nomad/api"

	"nomad-bridge-cni/test/lab"
)

// patience bounds every wait for Nomad, whose own back-offs reach half a minute.
const patience = 2 * time.Minute

// Wait is lab.Host.Eventually at Nomad's pace.
func Wait(h *lab.Host, condition func() error) {
	h.T.Helper()
	var err error
	for deadline := time.Now().Add(patience); time.Now().Before(deadline); time.Sleep(100 * time.Millisecond) {
		if err = condition(); err == nil {
			return
		}
	}
	h.T.Fatal(err)
}

// AwaitGone waits until no line of the host's snapshot matches one of the patterns.
func AwaitGone(h *lab.Host, patterns ...string) {
	h.T.Helper()
	trace := regexp.MustCompile(strings.Join(patterns, "|"))
	Wait(h, func() error {
		if left := slices.DeleteFunc(h.Snapshot(), func(line string) bool { return !trace.MatchString(line) }); len(left) > 0 {
			return fmt.Errorf("left on the host:\n%s", strings.Join(left, "\n"))
		}
		return nil
	})
}

// AwaitNoContainer waits until only what networks share is left: no host-side link, lease,
// record, chain or mapping of a container, whoever made it.
func AwaitNoContainer(h *lab.Host) {
	h.T.Helper()
	AwaitGone(h, `^link (veth|nbh-)`, `/cni/`, `^(attachments|pending|hostlinks|locks)/`, `CNI-(DN-)?[0-9a-f]{21}`, `--to-destination`, `(tcp|udp) \. \d+ :`)
}

// Ready waits until each server has a leader and a keyring, and each client can
// be given tasks for its drivers.
func Ready(agents ...*Agent) {
	for _, a := range agents {
		a.h.T.Helper()
		Wait(a.h, func() error {
			select {
			case <-a.exited:
				a.h.T.Fatalf("%s has exited:\n%s", a.Name, a.Log())
			default:
			}
			if err := a.ready(); err != nil {
				return fmt.Errorf("%s is not ready: %w", a.Name, err)
			}
			return nil
		})
	}
}

func (a *Agent) ready() error {
	if a.servers == nil {
		keys, _, err := a.API.Keyring().List(nil)
		if err == nil && len(keys) == 0 {
			return errors.New("its keyring is empty")
		}
		return err
	}
	if a.NodeID() == "" {
		return errors.New("it has no node ID")
	}
	node, _, err := a.API.Nodes().Info(a.NodeID(), &api.QueryOptions{AuthToken: a.servers[0].Token})
	if err != nil {
		return err
	}
	for _, name := range a.drivers() {
		if driver := node.Drivers[name]; node.Status != api.NodeStatusReady || driver == nil || !driver.Healthy {
			return fmt.Errorf("it is %s, with %s %+v", node.Status, name, driver)
		}
	}
	return nil
}
