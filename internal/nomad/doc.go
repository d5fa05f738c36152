// Package nomad is the connection to Nomad's HTTP API. It links net/http, so the plugin must
// not import it.
//
// A [Client] asks about allocations and their checks, follows the registry of services, and reads and
// writes Nomad Variables. On top of any [Store] of variables,
// [Load], [Replace] and [Update] keep versioned JSON values, and change them by check-and-set.
package nomad
