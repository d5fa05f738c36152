package lab

import (
	"fmt"
	"os"
	"strings"
	"sync"
	"time"

	"github.com/google/nftables"
)

// ForeignRules gives the host a chain of n iptables rules, as a program that bans
// addresses does. None of them matches a test's packets.
func (h *Host) ForeignRules(n int) {
	h.T.Helper()
	// In a user namespace a transaction must fit the default socket buffer.
	batch := n
	if users, _ := os.ReadFile("/proc/self/uid_map"); !strings.Contains(string(users), "4294967295") {
		batch = 250
	}
	h.Sh("iptables -N bans; iptables -A INPUT -p tcp --dport 22 -j bans")
	for first := 0; first < n; first += batch {
		var script strings.Builder
		for i := first; i < min(first+batch, n); i++ {
			fmt.Fprintf(&script, "-A bans -s 198.18.%d.%d/32 -j REJECT\n", i/256, i%256)
		}
		cmd := h.Command("iptables-restore", "--noflush")
		cmd.Stdin = strings.NewReader("*filter\n" + script.String() + "COMMIT\n")
		if out, err := cmd.CombinedOutput(); err != nil {
			h.T.Fatalf("iptables-restore: %v: %s", err, out)
		}
	}
}

// KeepCommitting has another program commit an nftables transaction at every
// interval, until stop is called or the test ends. It only adds and deletes an
// empty table of its own.
func (h *Host) KeepCommitting(interval time.Duration) (stop func()) {
	h.T.Helper()
	conn, err := nftables.New(nftables.AsLasting())
	h.Must(err)
	table := &nftables.Table{Family: nftables.TableFamilyINet, Name: "other_program"}
	commit := func() error {
		conn.DelTable(conn.AddTable(table))
		return conn.Flush()
	}
	h.Must(commit())
	stopping, stopped := make(chan struct{}), make(chan struct{})
	go func() {
		defer close(stopped)
		for tick := time.Tick(interval); ; {
			select {
			case <-stopping:
				return
			case <-tick:
			}
			if err := commit(); err != nil {
				h.T.Errorf("the other program's commit: %v", err)
				return
			}
		}
	}()
	stop = sync.OnceFunc(func() {
		close(stopping)
		<-stopped
		_ = conn.CloseLasting()
	})
	h.T.Cleanup(stop)
	return stop
}
