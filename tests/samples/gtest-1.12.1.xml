<?xml version="1.0" encoding="UTF-8"?>
<testsuites tests="5" failures="1" disabled="1" errors="0" time="0" timestamp="2026-12-29T16:52:40.408" name="AllTests">
  <testsuite name="Lb" tests="4" failures="1" disabled="1" skipped="1" errors="0" time="0" timestamp="2026-12-29T16:52:40.408">
    <testcase name="Passes" file="lb.cc" line="2" status="run" result="completed" time="0" timestamp="2026-12-29T16:52:40.408" classname="Lb" />
    <testcase name="Fails" file="lb.cc" line="3" status="run" result="completed" time="0" timestamp="2026-12-29T16:52:40.408" classname="Lb">
      <failure message="lb.cc:3&#x0A;Failed&#x0A;no answer" type=""><![CDATA[lb.cc:3
Failed
no answer]]></failure>
    </testcase>
    <testcase name="Skips" file="lb.cc" line="4" status="run" result="skipped" time="0" timestamp="2026-12-29T16:52:40.408" classname="Lb">
      <skipped message="lb.cc:4&#x0A;no licence"><![CDATA[lb.cc:4
no licence]]></skipped>
    </testcase>
    <testcase name="DISABLED_IsOff" file="lb.cc" line="5" status="notrun" result="suppressed" time="0" timestamp="1970-01-01T00:00:00.000" classname="Lb" />
  </testsuite>
  <testsuite name="Broken" tests="1" failures="0" disabled="0" skipped="1" errors="0" time="0" timestamp="2026-12-29T16:52:40.408">
    <testcase name="NeverRuns" file="lb.cc" line="7" status="run" result="skipped" time="0" timestamp="1970-01-01T00:00:00.000" classname="Broken">
      <skipped message="lb.cc:7&#x0A;"><![CDATA[lb.cc:7
]]></skipped>
    </testcase>
  </testsuite>
</testsuites>
