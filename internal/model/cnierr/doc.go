// Package cnierr gives errors the form in which a runtime must see them: a numeric code, and a
// message on one line.
//
// An error gets its code where it arises, as in cnierr.Config.Errorf(...), and can then be wrapped
// and joined like any other. At the plugin's edge, CodeOf finds the code again, and Message or
// TeardownMessage makes the text.
//
// A message names its cause and then, after a semicolon, the fix.
package cnierr
