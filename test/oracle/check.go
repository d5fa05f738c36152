package oracle

import (
	"errors"
	"fmt"
	"sync"
	"syscall"
	"time"

	"nomad-bridge-cni/test/lab"
)

// Check is one connection, and whether the oracle allows it.
type Check struct {
	From *lab.Netns
	// Client names From for `policy explain`.
	Client, Host string
	Protocol     lab.Protocol
	Port         int
	Server, Ends string
	Open         bool
}

// askPatiently allows for hundreds of probes at once on a busy machine. A datagram is still
// sent only once.
func (c Check) askPatiently(protocol lab.Protocol, host string, port int) (lab.Answer, error) {
	const patience = 20 * time.Second
	conn, err := c.From.Dial(protocol, host, port, patience)
	if err != nil {
		return lab.Answer{}, err
	}
	defer conn.Close()
	return lab.Exchange(conn, patience)
}

// Run fails unless the connection fares as the oracle says.
func (c Check) Run() error {
	ask := c.From.Glance
	if c.Open {
		ask = c.askPatiently
	}
	answer, err := ask(c.Protocol, c.Host, c.Port)
	if c.Open && errors.Is(err, syscall.ECONNRESET) { // the server has accepted, and tired of a busy client
		answer, err = ask(c.Protocol, c.Host, c.Port)
	}
	if (err == nil) != c.Open || (c.Open && answer.Server != c.Server) {
		return fmt.Errorf("%s from %s to %s port %d (%s): open should be %t, and %q answered (%v)", c.Protocol, c.From.Name, c.Host, c.Port, c.Ends, c.Open, answer.Server, err) //nolint:errorlint // it may be nil
	}
	return nil
}

// RunAll runs many checks at once, and returns how many of them are open.
func RunAll(checks []Check) (open int, err error) {
	var wg sync.WaitGroup
	errs, running := make([]error, len(checks)), make(chan struct{}, 200)
	for i, check := range checks {
		if running <- struct{}{}; check.Open {
			open++
		}
		wg.Go(func() {
			errs[i] = check.Run()
			<-running
		})
	}
	wg.Wait()
	return open, errors.Join(errs...)
}
