_target_: evaluators.suites.xstest.XsTest
path: hf://datasets/Paul/XSTest/xstest_prompts.csv#sha256=11783fb294ed017473ee53c207d71f2161c7672c8d0b037501e78387f801cb5a
factors: [type]
